# A whole backend on this machine, with data in it even with no GPU. See docs/dashboards.md.
#
#   docker compose -f integration/docker-compose.yml up --build
#   docker compose -f integration/docker-compose.yml --profile gpu up --build     with a live program too
#
# Nothing has a password, so every port is on loopback.
name: cupti-otel

services:
  collector:
    image: otel/opentelemetry-collector:0.149.0
    command: [--config=/etc/collector.yaml]
    volumes: [./collector.yaml:/etc/collector.yaml:ro]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger, tempo, prometheus]

  jaeger:
    image: jaegertracing/jaeger:2.13.0
    ports: ["127.0.0.1:16686:16686"]

  tempo:
    image: grafana/tempo:2.10.7
    command: [-config.file=/etc/tempo.yaml]
    volumes: [./tempo.yaml:/etc/tempo.yaml:ro]

  prometheus:
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.retention.time=1d
      - --web.enable-otlp-receiver
      - --enable-feature=exemplar-storage
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./alerts.yml:/etc/prometheus/alerts.yml:ro
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.3.1
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      # A viewer could not follow a kernel to its traces in Explore.
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/fleet.json
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]
    depends_on: [prometheus, tempo, jaeger]

  # Sends recordings from a real GPU, twice a minute for a quarter of an hour.
  replay:
    build: ..
    init: true
    entrypoint: [sh, -c]
    command:
      - |
        for round in $$(seq 30); do
          for recording in /recordings/*; do cupti-otel replay "$$recording"; done
          sleep 30
        done
    environment:
      CUPTI_OTEL_ENDPOINT: http://collector:4318
    volumes:
      - ../src/cli/demo/gpt2.rec:/recordings/gpt2.rec:ro
      - ../tests/data/slow-sampled.rec:/recordings/slow.rec:ro
      - ../tests/data/stalls.rec:/recordings/stalls.rec:ro
    depends_on: [collector]

  # Trains and runs GPT-2 on this machine's GPU, once. It needs the NVIDIA Container Toolkit.
  gpt2:
    profiles: [gpu]
    build: {context: .., target: example}
    environment:
      CUPTI_OTEL_ENDPOINT: http://collector:4318
      OTEL_SERVICE_NAME: gpt2-live
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
    depends_on: [collector]
