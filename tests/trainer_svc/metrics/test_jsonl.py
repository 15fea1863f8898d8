import asyncio

from paceline.run_folder import RunFolder
from refit.sender import Report
from trainer_svc.fleet.fleet import Fleet
from trainer_svc.metrics.jsonl import RunRecorder, truncate_records
from trainer_svc.metrics.timeline import Timeline


async def test_every_follower_gets_each_row_as_it_is_written_until_the_end(tmp_path):
    truncate_records(folder := RunFolder(tmp_path), None)
    recorder = RunRecorder(folder, Fleet(), Timeline(), [], {"step": 0}, None)
    followers = recorder.follow(), recorder.follow()
    waiting = asyncio.gather(*map(anext, followers))
    await recorder.log(Report(0, 0), {"eval/reward": 0.5})
    assert await waiting == [{"step": 0, "eval/reward": 0.5}] * 2
    waiting = asyncio.gather(*(anext(follower, "end") for follower in followers))
    asyncio.get_running_loop().call_soon(recorder.close)
    assert await waiting == ["end"] * 2
