async def execute(input_data, runtime_context):
    return input_data
