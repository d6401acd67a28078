# A stack for trying a model on one machine. Nothing in it has a login, so its ports are on loopback.
# MODEL_DIR and MODEL choose the config: MODEL_DIR/MODEL.toml.
name: stream-knn

x-stream-knn: &stream-knn
  build:
    context: ..
    dockerfile: deploy/Dockerfile
  environment:
    STREAM_KNN_BOOTSTRAP: kafka:19092
    STREAM_KNN_KERNELS: ${STREAM_KNN_KERNELS:-prebuilt}
  volumes:
    # The file keeps its name, which is the default name of the model and its topics.
    - &config
      type: bind
      source: ${MODEL_DIR:-../examples/orders}/${MODEL:-orders}.toml
      target: /etc/stream-knn/${MODEL:-orders}.toml
      read_only: true
      bind: { create_host_path: false }
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  kafka:
    image: apache/kafka:4.1.0
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: STACK://:19092,HOST://:9092,CONTROLLER://localhost:9093
      KAFKA_ADVERTISED_LISTENERS: STACK://kafka:19092,HOST://127.0.0.1:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: STACK:PLAINTEXT,HOST:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_INTER_BROKER_LISTENER_NAME: STACK
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@localhost:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR: 1
      KAFKA_TRANSACTION_STATE_LOG_MIN_ISR: 1
    ports: ["127.0.0.1:9092:9092"]
    volumes: ["kafka:/var/lib/kafka/data"]
    healthcheck:
      test: /opt/kafka/bin/kafka-topics.sh --bootstrap-server kafka:19092 --list
      interval: 15s
      timeout: 30s
      start_period: 2m
    restart: unless-stopped

  topics:
    <<: *stream-knn
    command: [topics, "/etc/stream-knn/${MODEL:-orders}.toml", --partitions, "1"]
    depends_on:
      kafka: { condition: service_healthy }

  worker:
    <<: *stream-knn
    command:
      - run
      - /etc/stream-knn/${MODEL:-orders}.toml
      - --state-dir
      - /var/lib/stream-knn/${MODEL:-orders}
    ports: ["127.0.0.1:8080:8080"]
    volumes: [*config, "state:/var/lib/stream-knn"]
    healthcheck:
      test:
        - CMD
        - python
        - -c
        - import http.client as h; c = h.HTTPConnection("127.0.0.1", 8080); c.request("GET", "/readyz"); exit(c.getresponse().status != 200)
      interval: 10s
      start_period: 2m
    depends_on:
      topics: { condition: service_completed_successfully }
    stop_grace_period: 1m # for the last snapshot
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["./prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.1
    environment:
      # Anyone on this machine may look, and both ways to log in are off.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/stream-knn.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./grafana/provider.yml:/etc/grafana/provisioning/dashboards/stream-knn.yml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/stream-knn.json:ro
    depends_on: [prometheus]
    restart: unless-stopped

volumes:
  kafka:
  prometheus:
  state:
