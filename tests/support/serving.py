"""`paceline serve` as a process, and the official client for it."""

import re

import openai

KEY = "sesame"


class Served:
    def __init__(self, project, *flags):
        self.process = project.start("serve", "--port", 0, *flags, env={"PACELINE_API_KEY": KEY})
        self.process.wait_for("Serving")
        self.url = re.search(r"at (http://\S+)/v1", self.process.output)[1]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0)


def client_of(url):
    return openai.AsyncOpenAI(base_url=url, api_key="-", max_retries=0)
