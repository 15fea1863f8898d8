"""An agent that earns 1 for a right answer at once, and half of that on a second try."""

from openai import AsyncOpenAI

from paceline.rewards import math_reward


async def play(row, base_url):
    messages = [{"role": "user", "content": row["prompt"]}]
    async with AsyncOpenAI(base_url=base_url, api_key="unused") as client:
        for reward in 1.0, 0.5:
            reply = await client.chat.completions.create(model="policy", messages=messages)
            messages.append(message := reply.choices[0].message)
            if math_reward([message.content or ""], [row["answer"]])[0]:
                return reward
            messages.append({"role": "user", "content": "That is wrong. Try again."})
    return 0.0
