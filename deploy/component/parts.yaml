# What the component adds to a pod. This one is never applied.
apiVersion: v1
kind: Pod
metadata:
  name: cupti-otel-parts
  annotations:
    config.kubernetes.io/local-config: "true"
spec:
  initContainers:
    - name: cupti-otel-install
      image: cupti-otel:0.1.0
      args: [install, /mnt/cupti-otel]
      volumeMounts:
        - {name: cupti-otel, mountPath: /mnt/cupti-otel}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      # No runAsUser: both images name an unprivileged user, and work under any other that the pod or the cluster picks.
      securityContext: &restricted
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
    - name: cupti-otel-collector
      image: otel/opentelemetry-collector:0.149.0
      # A native sidecar: it is stopped after the program has sent its last spans, and does not keep a Job running.
      # It has no startup probe, so the program never waits for it. The library retries until it answers.
      restartPolicy: Always
      args: [--config=/etc/cupti-otel/collector.yaml]
      envFrom:
        - configMapRef: {name: cupti-otel-collector}
      env:
        - {name: GOMEMLIMIT, value: 160MiB}
      volumeMounts:
        - {name: cupti-otel-collector, mountPath: /etc/cupti-otel, readOnly: true}
      resources:
        requests: {cpu: 100m, memory: 256Mi}
        limits: {memory: 256Mi}
      securityContext: *restricted
  containers:
    - name: program
      envFrom:
        - configMapRef: {name: cupti-otel}
      env:
        - {name: K8S_POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
        - {name: K8S_POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
        - {name: K8S_POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
        - {name: K8S_NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
      volumeMounts:
        - {name: cupti-otel, mountPath: /opt/cupti-otel, readOnly: true}
  volumes:
    - name: cupti-otel
      emptyDir: {}
    - name: cupti-otel-collector
      configMap: {name: cupti-otel-collector-config}
