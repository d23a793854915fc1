# The training image. From the project's root: docker build -f docker/Dockerfile -t rcal .
# torch's and FAISS's wheels bring their CUDA libraries; the NVIDIA container runtime adds the driver.
FROM python:3.11-slim-bookworm

ENV NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    PATH=/opt/rcal/bin:$PATH

# torch.compile needs a compiler at run time.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ \
    && rm -rf /var/lib/apt/lists/*

# The heaviest wheels first, in a layer that outlives changes to the source.
RUN python -m venv /opt/rcal \
    && pip install --no-cache-dir torch==2.14.1 torchvision==0.29.1

COPY pyproject.toml README.md /opt/source/
COPY configs /opt/source/configs
COPY rcal_dist /opt/source/rcal_dist
# hadolint ignore=DL3013
RUN pip install --no-cache-dir "/opt/source[s3]"

WORKDIR /workspace
ENTRYPOINT ["rcal"]
CMD ["doctor"]
