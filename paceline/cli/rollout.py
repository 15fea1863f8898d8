"""`paceline rollout`."""

import os
import socket
from typing import Annotated, Literal

import typer

from paceline.cli.common import MaxBatch, Rendezvous, become_service, check_address

app = typer.Typer()


@app.command()
def rollout(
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
    max_batch: MaxBatch = None,
    prometheus: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Serve Prometheus metrics here.")
    ] = None,
    rendezvous: Rendezvous = None,
) -> None:
    """Run one replica. The trainer tells it everything else."""
    import uvloop

    from paceline.net.address import checked_host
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
    from rollout_svc.replica import Options, serve

    name = name or f"{socket.gethostname()}-{os.getpid()}"
    options = Options(
        trainer,
        name,
        listen,
        advertise,
        transport or "",
        shared_gpu,
        patience,
        max_batch,
        prometheus,
        rendezvous,
    )
    uvloop.new_event_loop().run_until_complete(serve(options))
