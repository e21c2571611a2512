"""Takes identity from the context, which the host vouches for, and never from the input, which a model wrote."""

CEILINGS = {"manager": 1_000, "director": 10_000, "cfo": 1_000_000}


async def execute(input_data, runtime_context):
    amount = input_data.get("amount")
    if type(amount) not in (int, float) or amount <= 0:
        return {
            "success": False,
            "error": "`amount` must be a number above 0.",
            "error_type": "recoverable",
            "need_param": "amount",
            "user_message": "How much is the expense?",
        }

    # Always there, and empty for an admin who acts for someone else.
    title = runtime_context["actor_title"]
    ceiling = CEILINGS.get(title.strip().lower(), 0)
    if amount > ceiling:
        return {
            "success": False,
            "error": f"The title {title!r} may approve up to {ceiling}, not {amount}.",
            "non_retriable": True,
            "user_message": "This is above what you may approve.",
        }
    return {"approved": amount, "by": runtime_context["actor_name"]}
