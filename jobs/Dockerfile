# For jobs/rayjob.yaml. From a clone: docker build -f jobs/Dockerfile -t YOUR-REGISTRY/rayapp .
FROM rayproject/ray:2.61.0-py311-cpu
RUN sudo apt-get update -qq && sudo apt-get install -qq -y g++ procps
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
WORKDIR /home/ray/rayapp
COPY --chown=ray pyproject.toml constraints.txt README.md ./
COPY --chown=ray rayapp rayapp
COPY --chown=ray configs configs
# The image's own boto3 does not fit the botocore that s3fs needs.
RUN pip install --no-cache-dir --constraint constraints.txt '.[s3]' boto3
WORKDIR /home/ray
