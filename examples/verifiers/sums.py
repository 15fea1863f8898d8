"""A taskset of verifiers. Nothing here knows of Paceline."""

import re

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    total: int


class Sum(vf.Task[SumData]):
    @vf.reward
    async def right(self, trace: vf.Trace) -> float:
        return float(re.findall(r"\d+", trace.last_reply)[-1:] == [str(self.data.total)])

    @vf.reward(weight=0.2)
    async def brief(self, trace: vf.Trace) -> float:
        return float(len(trace.last_reply) < 20)


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    def load(self):
        for a in range(1, 7):
            for b in range(1, 7):
                yield Sum(SumData(prompt=f"What is {a} + {b}?", total=a + b), self.config.task)
