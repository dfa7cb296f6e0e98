# docker build -f Containerfile -t instep .
# docker run --rm --shm-size 1g --user "$(id -u)" -v "$PWD:/work" instep train data.csv --ranks 4
FROM python:3.12-slim

# For a GPU, give PyTorch's index for your CUDA version. The spark extra also needs Java in the image.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
ARG EXTRAS=excel,hdf5,onnx,s3

COPY constraints.txt /source/
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" torch==2.13.0
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN pip install --no-cache-dir -c /source/constraints.txt "/source[$EXTRAS]"

ENV INSTEP_CACHE=/tmp/instep-cache
WORKDIR /work
ENTRYPOINT ["instep"]
