# An image for cluster jobs:  docker build -t sft-app .
# The base needs Python 3.11 or newer from apt, and nvcc in the major CUDA version of the torch wheel.
ARG CUDA_IMAGE=nvidia/cuda:13.0.1-devel-ubuntu24.04
FROM ${CUDA_IMAGE}

# torch.compile needs the compiler and Python's headers at run time. Without libibverbs and its providers, NCCL
# uses TCP between nodes. The versions follow the base image.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends build-essential ca-certificates git python3-dev python3-venv tini \
        ibverbs-providers ibverbs-utils libibverbs1 librdmacm1 \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/venv
ENV PATH=/opt/venv/bin:$PATH
WORKDIR /opt/sft-app

# The slowest layers come first, so that a change to the code rebuilds only the last ones.
COPY constraints.txt ./
RUN pip install --no-cache-dir --constraint constraints.txt torch ninja packaging psutil setuptools wheel

# Compiled against the torch above. An empty FLASH_ATTN leaves it out, and torch's own varlen kernel is used.
# flash-attn 2.8.3 does not build against torch 2.14, so constraints.txt has to keep torch below that.
ARG FLASH_ATTN="flash-attn>=2.7,<3"
ARG MAX_JOBS=4
RUN if [ -n "$FLASH_ATTN" ]; then \
        pip install --no-cache-dir --no-build-isolation --constraint constraints.txt "$FLASH_ATTN"; \
    fi

COPY pyproject.toml ./
# All that the shipped recipes and groups need. The kernels of `mamba` are compiled against the torch above too.
# MLflow's server does not install beside constraints.txt, so the image has its client and its SQLite store.
ARG EXTRAS="8bit compressed deepspeed float8 gcs hybrid mamba qlora s3 tensorboard vision"
RUN python3 -c "import os, tomllib; p = tomllib.load(open('pyproject.toml', 'rb'))['project']; \
extras = [r for e in os.environ['EXTRAS'].split() for r in p['optional-dependencies'][e]]; \
print(*p['dependencies'], file=open('requirements.txt', 'w'), sep=chr(10)); print(*extras, sep=chr(10))" > extras.txt \
    && pip install --no-cache-dir --constraint constraints.txt --requirement requirements.txt \
        mlflow-skinny alembic sqlalchemy \
    && pip install --no-cache-dir --no-build-isolation --constraint constraints.txt --requirement extras.txt

COPY README.md LICENSE ./
COPY conf conf
COPY sft_app sft_app
COPY launch launch
RUN pip install --no-cache-dir --no-deps . && sft-app --help

# Not part of the package. PYTHONPATH lets `python3 -m qualify` find them from any folder.
COPY Makefile ./
COPY benchmarks benchmarks
COPY qualify qualify
ENV PYTHONPATH=/opt/sft-app

RUN useradd --uid 10001 --user-group --create-home trainer \
    && install -d -o trainer -g trainer /cache /runs
USER 10001
# Keys and tokens (WANDB_API_KEY, HF_TOKEN) are given when the container starts, never here.
ENV XDG_CACHE_HOME=/cache \
    HF_HOME=/cache/huggingface \
    TRITON_CACHE_DIR=/cache/triton \
    WANDB_DATA_DIR=/cache/wandb
VOLUME ["/cache", "/runs"]
WORKDIR /runs

# tini hands SIGTERM to the launcher, which has the ranks save and exits with 75.
ENTRYPOINT ["tini", "--", "/opt/sft-app/launch/torchrun.sh"]
