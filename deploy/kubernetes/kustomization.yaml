apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Not among the resources, so that `kubectl delete -k` leaves the volumes and the secret.
namespace: stream-knn
labels:
  - includeSelectors: true
    pairs:
      app.kubernetes.io/name: stream-knn
      app.kubernetes.io/instance: orders
images:
  - name: stream-knn
    newName: registry.example.com/stream-knn
    newTag: 0.3.0
configMapGenerator:
  # Its name gets a hash of the file, so a changed config restarts the workers one by one.
  - name: orders
    files: [config.toml]
resources: [worker.yaml, topics.yaml]
