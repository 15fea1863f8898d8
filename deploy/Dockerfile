# One image for the trainer and the replicas. Build it from the checkout's root:
#   docker build -f deploy/Dockerfile -t paceline .

# Any image with Python 3.11+, venv and bash. On a GPU, it needs a C compiler too, for Triton.
ARG BASE=python:3.12
FROM ${BASE}

# For example "vllm,megatron".
ARG EXTRAS=""
# "cpu", or a CUDA build such as "cu129". Empty takes torch's default build.
ARG TORCH_BACKEND=""

RUN python3 -m venv /opt/paceline && /opt/paceline/bin/pip install --no-cache-dir uv
ENV PATH=/opt/paceline/bin:$PATH PYTHONUNBUFFERED=1

# The dependencies come first, so that a change to the source does not fetch them again.
# The user cannot write bytecode here, and would otherwise compile torch at every start.
WORKDIR /opt/source
COPY pyproject.toml ./
RUN uv pip install --python /opt/paceline --no-cache --compile-bytecode --requirements pyproject.toml \
        ${EXTRAS:+--extra=$EXTRAS} ${TORCH_BACKEND:+--torch-backend=$TORCH_BACKEND}
COPY . ./
RUN pip install --no-cache-dir --no-deps . && install deploy/claim-gpus.sh /opt/paceline/bin/claim-gpus

# A new named volume takes the owner of the folder that it covers.
RUN useradd --create-home --uid 1000 paceline \
    && install -d -o paceline -g paceline /runs /claims /home/paceline/.cache
USER paceline
WORKDIR /home/paceline
ENTRYPOINT ["paceline"]
