"""Defines the commands that run a service's processes: a trainer, a replica, or their ranks."""

import os
import socket
from pathlib import Path
from typing import Annotated, Any, Literal, NoReturn

import typer

from paceline.cli import common
from paceline.cli.common import ConfigFile, Overrides, become_service, check_address
from paceline.net.address import checked_host, split_address


def trainer(config: ConfigFile, overrides: Overrides = None) -> None:
    """Run the trainer service alone. It waits for replicas."""
    from paceline.config import load_config
    from paceline.distributed.rank_info import rank_from_environment
    from paceline.errors import PacelineError

    overrides = overrides or []
    settings = load_config(config, overrides).trainer
    if given := rank_from_environment(settings.ranks):
        if "ranks" in settings.model_fields_set and settings.ranks != given.world_size:
            raise PacelineError(
                f"trainer.ranks is {settings.ranks}, but {given.world_size} were started"
            )
        if given.rank:
            rank(given.world_size)
        overrides.append(f"trainer.ranks={given.world_size}")
        _open_rendezvous(given.host, given.port)
    _serve_as_trainer(config, overrides, eval_only=False)


def _open_rendezvous(host: str, port: int) -> None:
    """Lets the other ranks wait for as long as it takes to fetch the data and the model."""
    from paceline.distributed.rendezvous import open_at

    open_at(host, port)


def evaluator(config: ConfigFile) -> None:
    """Run the service behind `paceline eval`."""
    _serve_as_trainer(config, [], eval_only=True)


def _serve_as_trainer(config: Path, overrides: list[str], *, eval_only: bool) -> None:
    import uvloop

    from paceline.config import load_config
    from trainer_svc.main import serve

    common.outlive_the_terminal()
    become_service()
    serving = serve(load_config(config, overrides), config, eval_only=eval_only)
    uvloop.new_event_loop().run_until_complete(serving)


def rollout(
    context: typer.Context,
    trainer: Annotated[str, typer.Option(metavar="HOST:PORT", help="The trainer's address.")],
    name: Annotated[str | None, typer.Option(help="For logs and status.")] = None,
    listen: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Default: a free port on the route to the trainer."),
    ] = None,
    advertise: Annotated[
        str | None, typer.Option(metavar="HOST", help="Where the trainer reaches this replica.")
    ] = None,
    transport: Annotated[
        Literal["auto", "nccl", "gloo", "ipc", "grpc"] | None,
        typer.Option(help="Replaces the run's refit.transport, for this replica."),
    ] = None,
    shared_gpu: Annotated[
        bool, typer.Option("--shared-gpu", help="Leave room for later replicas on this GPU.")
    ] = False,
    patience: Annotated[
        float, typer.Option(min=1, help="Seconds to wait for a trainer that does not answer.")
    ] = 600,
    max_batch: common.MaxBatch = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
    ] = None,
    rendezvous: common.Rendezvous = None,
) -> None:
    """Run one replica. The trainer tells it everything else."""
    import uvloop

    from paceline.net.auth import check_exposure

    for address in filter(None, [trainer or "''", listen, prometheus, rendezvous]):
        check_address(address)
    try:
        advertise = advertise and checked_host(advertise)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    for own in listen, prometheus:  # Before torch loads. A default is checked once it is known.
        check_exposure(own or "localhost:0")
    become_service()
    if rendezvous:
        _open_rendezvous(*split_address(rendezvous))
    from rollout_svc.replica import Options, serve

    name = name or f"{socket.gethostname()}-{os.getpid()}"
    context.params.update(name=name, advertise=advertise, transport=transport or "")
    uvloop.new_event_loop().run_until_complete(serve(Options(**context.params)))


def node(
    rendezvous: Annotated[str, typer.Option(metavar="HOST:PORT", help="As on the first node.")],
    node_rank: Annotated[int, typer.Option(min=1, help="The first node is 0.")],
) -> None:
    """Lend this machine's GPUs to a replica, `generate` or `serve` that spans nodes."""
    check_address(rendezvous)
    become_service()
    from paceline.distributed.worker import run_node

    run_node(*split_address(rendezvous), node_rank)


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
