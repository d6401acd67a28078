apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: orders
spec:
  serviceName: orders
  replicas: 2
  # A worker that is catching up must not hold back the others' start.
  podManagementPolicy: Parallel
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
  template:
    metadata:
      labels: { app.kubernetes.io/component: worker }
    spec:
      terminationGracePeriodSeconds: 60 # for the last snapshot
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: { app.kubernetes.io/component: worker }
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
        - name: worker
          image: stream-knn
          args: [run, /etc/stream-knn/config.toml]
          ports:
            - { name: http, containerPort: 8080 }
          # Only /healthz may restart a worker: restoring and catching up can take long.
          startupProbe:
            httpGet: { path: /healthz, port: http }
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: { path: /healthz, port: http }
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: http }
            periodSeconds: 5
            timeoutSeconds: 5
          # No CPU limit, because throttling shows as latency.
          resources:
            requests: { cpu: "1", memory: 2Gi }
            limits: { memory: 2Gi }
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
            - { name: state, mountPath: /var/lib/stream-knn }
      volumes:
        - name: config
          configMap: { name: orders }
        - name: kafka
          secret: { secretName: orders-kafka, defaultMode: 288 } # 0440
        - name: tmp
          emptyDir: { sizeLimit: 256Mi }
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 5Gi }
---
apiVersion: v1
kind: Service
metadata:
  name: orders
spec:
  clusterIP: None
  publishNotReadyAddresses: true # metrics matter most while a worker is not ready
  selector: { app.kubernetes.io/component: worker }
  ports:
    - { name: http, port: 8080, targetPort: http }
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: orders
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: { app.kubernetes.io/component: worker }
