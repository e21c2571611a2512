"""Calls a local skill, and then one of the host's. Both get the caller's identity from the daemon."""


async def execute(input_data, runtime_context):
    call_skill = runtime_context["call_skill"]

    approval = await call_skill("approve_expense", {"amount": input_data["amount"]})
    if not approval["success"]:
        return approval

    runtime_context["progress"]("approved", 0.5)
    sent = await call_skill("send_message", {"text": f"You approved {approval['data']['approved']}."})
    return approval if sent["success"] else sent
