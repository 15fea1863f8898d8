import json

from rollout_svc.envs.transcript import MAX_CHARACTERS, MAX_MESSAGES, Transcript


def said(role, content):
    return {"role": role, "content": content}


def test_a_message_is_kept_once_and_a_reply_as_it_was_sampled():
    image = [{"type": "text", "text": "See "}, {"type": "image_url", "image_url": {"url": "data:"}}]
    parsed = {"role": "assistant", "tool_calls": [{"function": {"name": "look"}}]}
    transcript = Transcript()
    transcript.add_call([said("user", image)])["content"] = "<call>look</call>"
    transcript.add_call([said("user", image), parsed, said("tool", "a cat")])["content"] = "Cat"
    transcript.add_call([said("user", "Anew"), parsed])["content"] = "Bye"
    assert json.loads(transcript.to_json()) == [
        said("user", "See [image]"),
        said("assistant", "<call>look</call>"),
        said("tool", "a cat"),
        said("assistant", "Cat"),
        said("user", "Anew"),
        said("assistant", '{"name": "look"}'),
        said("assistant", "Bye"),
    ]


def test_a_long_episode_loses_its_middle_and_the_middle_of_its_longest_messages():
    transcript = Transcript()
    short = [said("user", str(number)) for number in range(1000)]
    transcript.add_call([said("tool", f"begin{'x' * 10**6}end"), *short])["content"] = "Done"
    first, second, *_, last = messages = json.loads(transcript.to_json())
    assert len(messages) == MAX_MESSAGES and "747 messages are left out" in str(messages)
    assert MAX_CHARACTERS - 2 < sum(len(m["content"]) for m in messages) <= MAX_CHARACTERS
    assert first["content"].startswith("begin") and first["content"].endswith("end")
    assert (second, last) == (said("user", "0"), said("assistant", "Done"))
