# docker build -t cupti-otel:0.1.0 .                       the command and the library
# docker build -t cupti-otel:0.1.0 --target with-cupti .   and NVIDIA's libcupti, for application images that have none

FROM rust:1.95-trixie AS build
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && python3 -m venv /opt/tools
ENV PATH=/opt/tools/bin:$PATH
WORKDIR /src
COPY pyproject.toml .
RUN pip install --upgrade pip && pip install --group package
COPY . .
RUN packaging/build /dist && mkdir /package && tar -xzf /dist/*.tar.gz -C /package --strip-components 1

FROM python:3.13-slim-trixie AS cupti
COPY packaging/spare-cupti .
RUN ./spare-cupti /cupti

FROM debian:trixie-slim AS base
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /package /usr/local
USER 65532:65532
ENTRYPOINT ["cupti-otel"]

FROM base AS with-cupti
COPY --from=cupti /cupti /usr/local/lib/cupti

# For the live example in integration/docker-compose.yml.
FROM pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime AS example
COPY --from=build /dist/*.whl /tmp/
RUN pip install --no-cache-dir /tmp/*.whl transformers==5.17.0
COPY examples/gpt2.py .
CMD ["cupti-otel", "run", "--summary", "--start", "range:warm-up:1", "--", "python", "gpt2.py"]

FROM base
