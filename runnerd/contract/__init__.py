"""What hosts and skills program against: messages, and rules as pure functions."""
