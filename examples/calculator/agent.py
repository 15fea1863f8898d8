"""An agent is an async function: a data row and an OpenAI base URL in, a reward out."""

import ast
import json
import operator

from openai import AsyncOpenAI

from paceline.rewards import math_reward

CALCULATOR = {
    "type": "function",
    "function": {
        "name": "calculate",
        "description": "Evaluates arithmetic with + - * / and brackets.",
        "parameters": {
            "type": "object",
            "properties": {"expression": {"type": "string"}},
            "required": ["expression"],
        },
    },
}
OPERATORS = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.USub: operator.neg,
}


async def solve(row, base_url):
    messages = [{"role": "user", "content": row["prompt"]}]
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        while True:  # agent.max_turns ends it, if the model does not.
            reply = await client.chat.completions.create(
                model="policy", messages=messages, tools=[CALCULATOR]
            )
            messages.append(message := reply.choices[0].message)
            if not message.tool_calls:
                return math_reward([message.content], [row["answer"]])[0]
            for call in message.tool_calls:
                result = calculate(call.function.arguments)
                messages.append({"role": "tool", "tool_call_id": call.id, "content": result})


def calculate(arguments):
    """The model wrote the expression, so it is walked and never run."""
    try:
        return f"{value(ast.parse(json.loads(arguments)['expression'], mode='eval').body):.15g}"
    except Exception:
        return "error"


def value(node):
    match node:
        case ast.Constant(value=int() | float()):
            return node.value
        case ast.BinOp():
            return OPERATORS[type(node.op)](value(node.left), value(node.right))
        case ast.UnaryOp():
            return OPERATORS[type(node.op)](value(node.operand))
    raise ValueError("not arithmetic")
