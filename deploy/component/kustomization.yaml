# Traces every workload that has the label cupti-otel/inject: "true". See docs/kubernetes.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component

resources:
  - parts.yaml

configMapGenerator:
  # The program's variables. Its own `env` wins over these, and can refer to them.
  - name: cupti-otel
    literals:
      - CUDA_INJECTION64_PATH=/opt/cupti-otel/libcupti_otel.so
      - NVTX_INJECTION64_PATH=/opt/cupti-otel/libcupti_otel.so
      - PYTHONPATH=/opt/cupti-otel/python
      # Not the usual port, which a Collector of the application's may have.
      - CUPTI_OTEL_ENDPOINT=http://127.0.0.1:14318
      - CUPTI_OTEL_METRIC_INTERVAL=15s
  # The sidecar's variables.
  - name: cupti-otel-collector
    literals:
      - OTLP_ENDPOINT=dns:///cupti-otel-gateway.observability:4317
      - OTLP_INSECURE=true
  - name: cupti-otel-collector-config
    files:
      - collector.yaml

# Patches would have to know the containers' names, or would replace their lists. Replacements add to any of them.
# Each copies one entry from parts.yaml to the three places where a kind of workload keeps its pod.
replacements:
  - source:
      <<: &parts {kind: Pod, name: cupti-otel-parts}
      fieldPath: spec.initContainers.[name=cupti-otel-install]
    targets:
      - <<: &template
          select: {labelSelector: cupti-otel/inject=true}
          reject: [{kind: CronJob}, {kind: Pod}]
          options: {create: true}
        fieldPaths: ["spec.template.spec.initContainers.[name=cupti-otel-install]"]
      - <<: &cron_job
          select: {labelSelector: cupti-otel/inject=true, kind: CronJob}
          options: {create: true}
        fieldPaths: ["spec.jobTemplate.spec.template.spec.initContainers.[name=cupti-otel-install]"]
      - <<: &pod
          select: {labelSelector: cupti-otel/inject=true, kind: Pod}
          options: {create: true}
        fieldPaths: ["spec.initContainers.[name=cupti-otel-install]"]
  - source: {<<: *parts, fieldPath: "spec.initContainers.[name=cupti-otel-collector]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.initContainers.[name=cupti-otel-collector]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.initContainers.[name=cupti-otel-collector]"]}
      - {<<: *pod, fieldPaths: ["spec.initContainers.[name=cupti-otel-collector]"]}
  - source: {<<: *parts, fieldPath: "spec.volumes.[name=cupti-otel]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.volumes.[name=cupti-otel]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.volumes.[name=cupti-otel]"]}
      - {<<: *pod, fieldPaths: ["spec.volumes.[name=cupti-otel]"]}
  - source: {<<: *parts, fieldPath: "spec.volumes.[name=cupti-otel-collector]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.volumes.[name=cupti-otel-collector]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.volumes.[name=cupti-otel-collector]"]}
      - {<<: *pod, fieldPaths: ["spec.volumes.[name=cupti-otel-collector]"]}
  - source: {<<: *parts, fieldPath: "spec.containers.0.volumeMounts.0"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.containers.*.volumeMounts.[name=cupti-otel]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.*.volumeMounts.[name=cupti-otel]"]}
      - {<<: *pod, fieldPaths: ["spec.containers.*.volumeMounts.[name=cupti-otel]"]}
  # An entry of envFrom has no name to select it by, so one is made with a prefix and then overwritten.
  - source: {<<: *parts, fieldPath: "spec.containers.0.envFrom.0"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.containers.*.envFrom.[prefix=replaced]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.*.envFrom.[prefix=replaced]"]}
      - {<<: *pod, fieldPaths: ["spec.containers.*.envFrom.[prefix=replaced]"]}
  - source: {<<: *parts, fieldPath: "spec.containers.0.env.[name=K8S_POD_NAME]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.containers.*.env.[name=K8S_POD_NAME]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.*.env.[name=K8S_POD_NAME]"]}
      - {<<: *pod, fieldPaths: ["spec.containers.*.env.[name=K8S_POD_NAME]"]}
  - source: {<<: *parts, fieldPath: "spec.containers.0.env.[name=K8S_POD_UID]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.containers.*.env.[name=K8S_POD_UID]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.*.env.[name=K8S_POD_UID]"]}
      - {<<: *pod, fieldPaths: ["spec.containers.*.env.[name=K8S_POD_UID]"]}
  - source: {<<: *parts, fieldPath: "spec.containers.0.env.[name=K8S_POD_NAMESPACE]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.containers.*.env.[name=K8S_POD_NAMESPACE]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.*.env.[name=K8S_POD_NAMESPACE]"]}
      - {<<: *pod, fieldPaths: ["spec.containers.*.env.[name=K8S_POD_NAMESPACE]"]}
  - source: {<<: *parts, fieldPath: "spec.containers.0.env.[name=K8S_NODE_NAME]"}
    targets:
      - {<<: *template, fieldPaths: ["spec.template.spec.containers.*.env.[name=K8S_NODE_NAME]"]}
      - {<<: *cron_job, fieldPaths: ["spec.jobTemplate.spec.template.spec.containers.*.env.[name=K8S_NODE_NAME]"]}
      - {<<: *pod, fieldPaths: ["spec.containers.*.env.[name=K8S_NODE_NAME]"]}
