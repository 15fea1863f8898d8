"""The commands behind a service of several processes."""

from typing import Annotated, Any, NoReturn

import typer

from paceline.cli.common import become_service, check_address

app = typer.Typer()


@app.command()
def node(
    rendezvous: Annotated[str, typer.Option(metavar="HOST:PORT", help="As on the first node.")],
    node_rank: Annotated[int, typer.Option(min=1, help="The first node is 0.")],
) -> None:
    """Lend this machine's GPUs to a replica, `generate` or `serve` that spans nodes."""
    from paceline.net.address import split_address

    check_address(rendezvous)
    become_service()
    from paceline.distributed.worker import run_node

    run_node(*split_address(rendezvous), node_rank)


@app.command(hidden=True)
def rank(ranks: int = 0) -> NoReturn:
    """Run a rank other than 0."""
    from paceline.distributed.rank_info import rank_from_environment

    become_service()
    if not (own := rank_from_environment(ranks)):
        raise typer.BadParameter("this command is started by Paceline alone")
    from paceline.distributed.worker import follow

    def build_worker(job: dict[str, Any]) -> object:
        if job.pop("role") == "learner":
            from trainer_svc.workers.learner_worker import build_learner_worker

            return build_learner_worker(**job)
        from rollout_svc.engines.registry import build_follower

        return build_follower(**job)

    follow(own, build_worker)
