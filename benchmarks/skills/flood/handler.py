async def execute(input_data, runtime_context):
    for _ in range(10):
        print(input_data["text"], end="")
