apiVersion: v1
kind: Namespace
metadata:
  name: systrace
  labels:
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: systrace
  namespace: systrace
data:
  config.toml: |
    max-disk = "10GiB"
    max-age = "14d"
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: systrace
  namespace: systrace
  labels:
    app.kubernetes.io/name: systrace
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: systrace
  template:
    metadata:
      labels:
        app.kubernetes.io/name: systrace
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9464"
    spec:
      hostPID: true
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      nodeSelector:
        kubernetes.io/os: linux
      # Nodes with accelerators are mostly tainted.
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: systrace
          # Made by `cargo xtask package`, and pushed to a registry of yours.
          image: systrace:0.1.0
          command: [/usr/bin/systrace-daemon]
          args: [--discover, --config=/etc/systrace/config.toml, "--metrics=$(POD_IP):9464"]
          env:
            - name: POD_IP
              valueFrom:
                fieldRef:
                  fieldPath: status.podIP
            # For telemetry, the node's own NVML or DCMI.
            - name: SYSTRACE_DRIVER_ROOT
              value: /proc/1/root
            - name: SYSTRACE_HOST
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
          ports:
            - name: metrics
              containerPort: 9464
          securityContext:
            privileged: true
            readOnlyRootFilesystem: true
          # A CPU limit would throttle the recorders, and lose events.
          resources:
            requests:
              cpu: 200m
              memory: 256Mi
            limits:
              memory: 2Gi
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - name: recordings
              mountPath: /var/lib/systrace
            - name: config
              mountPath: /etc/systrace
              readOnly: true
            # BTF, the cgroups' limits, and ftrace.
            - name: sys
              mountPath: /sys
            # Only for the names of its folders, which are those of the pods.
            - name: pods
              mountPath: /var/log/pods
              readOnly: true
      volumes:
        - name: recordings
          hostPath:
            path: /var/lib/systrace
            type: DirectoryOrCreate
        - name: config
          configMap:
            name: systrace
        - name: sys
          hostPath:
            path: /sys
        - name: pods
          hostPath:
            path: /var/log/pods
