# Creates the missing topics. Leave it out where topics are managed in some other way.
apiVersion: batch/v1
kind: Job
metadata:
  name: orders-topics
spec:
  # A Job cannot be changed, so it makes way for the next `kubectl apply`.
  ttlSecondsAfterFinished: 120
  template:
    metadata:
      labels: { app.kubernetes.io/component: topics }
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: { type: RuntimeDefault }
      containers:
        - name: topics
          image: stream-knn
          args: [topics, /etc/stream-knn/config.toml]
          resources:
            requests: { cpu: 100m, memory: 512Mi }
            limits: { memory: 512Mi }
          env:
            - { name: STREAM_KNN_LOG_FORMAT, value: json }
            - name: STREAM_KNN_SASL_USERNAME
              valueFrom:
                secretKeyRef: { name: orders-kafka, key: username }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/stream-knn, readOnly: true }
            - { name: kafka, mountPath: /etc/kafka, readOnly: true }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap: { name: orders }
        - name: kafka
          secret: { secretName: orders-kafka, defaultMode: 288 } # 0440
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
