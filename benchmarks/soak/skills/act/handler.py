import os
import signal


async def execute(input_data, runtime_context):
    token, act = input_data["token"], input_data["act"]
    with open("tokens", "a") as tokens:  # first, so that a run which did anything at all is counted
        tokens.write(token + "\n")
    if marker := input_data.get("marker"):
        os.posix_spawn("/bin/sleep", [marker, "900"], {}, setsid=True)
    print(token, flush=True)
    runtime_context["progress"](token)

    if act == "return":
        return {"token": token, "user_id": runtime_context["user_id"]}
    if act == "raise":
        raise RuntimeError(token)
    if act == "exit":
        os._exit(3)
    if act == "segfault":
        os.kill(os.getpid(), signal.SIGSEGV)
    if act == "flood":
        for _ in range(32):
            print(token.ljust(64 * 1024, "."), flush=True)
    hoard = b"." * (48 << 20) if act == "hoard" else b""
    await runtime_context["abort_signal"].wait()
    return len(hoard)
