# Beside systrace.yaml, after:
#   kubectl -n systrace create secret generic systrace-ship --from-env-file=ship.env
# That file has URL=s3://BUCKET/PREFIX, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and perhaps AWS_ENDPOINT_URL.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: systrace-ship
  namespace: systrace
  labels:
    app.kubernetes.io/name: systrace-ship
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: systrace-ship
  template:
    metadata:
      labels:
        app.kubernetes.io/name: systrace-ship
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      nodeSelector:
        kubernetes.io/os: linux
      tolerations:
        - operator: Exists
          effect: NoSchedule
      containers:
        - name: ship
          image: systrace:0.1.0
          command: [/usr/bin/systrace]
          args: [ship, /var/lib/systrace, "$(URL)"]
          envFrom:
            - secretRef:
                name: systrace-ship
          securityContext:
            runAsNonRoot: true
            runAsUser: 65534
            # The image has no group systrace, so recordings are readable by root's.
            runAsGroup: 0
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
          resources:
            requests:
              cpu: 10m
              memory: 64Mi
            limits:
              memory: 256Mi
          volumeMounts:
            - name: recordings
              mountPath: /var/lib/systrace
              readOnly: true
      volumes:
        - name: recordings
          hostPath:
            path: /var/lib/systrace
            type: DirectoryOrCreate
