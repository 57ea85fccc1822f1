# A GPU workload like any other. The label is all that it knows of cupti-otel.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
  labels:
    cupti-otel/inject: "true"
spec:
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: pytorch/pytorch:2.9.1-cuda12.8-cudnn9-runtime
          command:
            - python
            - -c
            - |
              import time, torch
              model = torch.nn.TransformerEncoderLayer(1024, 16).cuda()
              while True:
                  with torch.no_grad(), torch.cuda.nvtx.range("request"):
                      model(torch.randn(128, 8, 1024).cuda()).cpu()
                  time.sleep(0.1)
          env:
            - {name: OTEL_SERVICE_NAME, value: inference}
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: tmp
          emptyDir: {}
