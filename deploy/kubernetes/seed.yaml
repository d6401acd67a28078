# Applied by hand while a worker is stopped: holds its volume, so that a snapshot can be copied in.
apiVersion: v1
kind: Pod
metadata:
  name: seed
  namespace: stream-knn
spec:
  automountServiceAccountToken: false
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  securityContext:
    runAsNonRoot: true
    runAsUser: 10001
    runAsGroup: 10001
    fsGroup: 10001
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: { type: RuntimeDefault }
  containers:
    - name: seed
      image: debian:bookworm-slim
      command: [sleep, "3600"]
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: { drop: [ALL] }
      volumeMounts:
        - { name: state, mountPath: /var/lib/stream-knn }
  volumes:
    - name: state
      persistentVolumeClaim: { claimName: state-orders-0 }
