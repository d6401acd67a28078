# Each model is one job, with a name that starts "stream-knn". docs/deployment.md has the remedies.
groups:
  - name: stream-knn-service
    rules:
      - alert: StreamKnnNoReadyWorker
        # The range remembers a job whose targets have all left service discovery.
        expr: |
          group by (job) (last_over_time(up{job=~"stream-knn.*"}[1d]))
          unless group by (job) (stream_knn_ready == 1)
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: No worker of {{ $labels.job }} is ready.
      - alert: StreamKnnWorkerDown
        expr: up{job=~"stream-knn.*"} == 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Prometheus cannot scrape {{ $labels.instance }}.
      - alert: StreamKnnWorkerNotReady
        expr: stream_knn_ready == 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.instance }} is not ready; its /readyz says why.
      - alert: StreamKnnRestarting
        expr: changes(process_start_time_seconds{job=~"stream-knn.*"}[30m]) >= 3
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.instance }} restarted {{ $value }} times in 30 minutes.
      - alert: StreamKnnDisconnected
        # Sooner than the five minutes after which the worker exits.
        expr: stream_knn_connected == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: No broker answers {{ $labels.instance }}.
      - alert: StreamKnnFallingBehind
        expr: stream_knn_lag > 1000 and deriv(stream_knn_lag[10m]) >= 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Worker {{ $labels.instance }} is {{ $value | humanize }} behind on {{ $labels.topic }}, and not gaining.
      - alert: StreamKnnSlow
        expr: |
          histogram_quantile(0.99, sum by (job, le) (rate(stream_knn_latency_seconds_bucket[5m]))) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The 99th percentile of latency in {{ $labels.job }} is {{ $value | humanizeDuration }}.
      - alert: StreamKnnDeadLetters
        expr: rate(stream_knn_dead_letters_total[10m]) / rate(stream_knn_messages_total[10m]) > 0.01
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Of {{ $labels.topic }}, {{ $value | humanizePercentage }} is unusable.
      - alert: StreamKnnOffsetsLost
        # Not increase(): a loss is mostly found at start, before the first scrape.
        expr: |
          stream_knn_lost_offsets_total > 0
          unless stream_knn_lost_offsets_total == stream_knn_lost_offsets_total offset 1h
        labels: { severity: critical }
        annotations:
          summary: Kafka dropped offsets of {{ $labels.topic }} before {{ $labels.instance }} read them.
      - alert: StreamKnnSnapshotsFailing
        expr: increase(stream_knn_snapshot_failures_total[5m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The disk refuses the snapshots of {{ $labels.instance }}.
      - alert: StreamKnnSnapshotStale
        expr: stream_knn_snapshot_age_seconds > 1800
        labels: { severity: critical }
        annotations:
          summary: Worker {{ $labels.instance }} has had unsaved changes for {{ $value | humanizeDuration }}.

  # The model's counters come back from a snapshot, so a crash lowers them a little. increase()
  # would take that for a reset, and count the whole total again; delta() does not.
  - name: stream-knn-model
    rules:
      - alert: StreamKnnWorseThanBaseline
        expr: max by (job, target) (stream_knn_loss / stream_knn_baseline_loss) > 1.05
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: The running rate or mean predicts {{ $labels.target }} better than {{ $labels.job }} does.
      - alert: StreamKnnLowSupport
        expr: |
          sum by (job) (rate(stream_knn_flagged_total[15m]))
          / sum by (job) (rate(stream_knn_predictions_total[15m])) > 0.2
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: Of the predictions of {{ $labels.job }}, {{ $value | humanizePercentage }} have low support.
      - alert: StreamKnnLowRecall
        expr: min by (job) (stream_knn_recall) < 0.9
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: The index of {{ $labels.job }} finds {{ $value | humanizePercentage }} of the true neighbors.
      - alert: StreamKnnNotLearning
        expr: |
          sum by (job) (increase(stream_knn_predictions_total[1d])) > 100
          and max by (job) (stream_knn_learned_total - stream_knn_learned_total offset 1d) == 0
        labels: { severity: warning }
        annotations:
          summary: For a day, {{ $labels.job }} has answered queries and learned nothing.
      - alert: StreamKnnMostlyOverdue
        # With most outcomes cut off, the few that come make all the other items late.
        expr: |
          sum by (job) (delta(stream_knn_join_overdue_total[6h]))
          / (sum by (job) (delta(stream_knn_learned_total[6h])) > 100) > 0.9
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Nearly all that {{ $labels.job }} learns is deadlines that passed with no outcome.
      - alert: StreamKnnQueriesExpiring
        expr: |
          (sum by (job) (delta(stream_knn_join_expired_total[6h])) > 100)
          > 0.25 * sum by (job) (delta(stream_knn_learned_total[6h]))
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Many queries of {{ $labels.job }} leave the join without an outcome.
      - alert: StreamKnnDrift
        expr: max by (job) (delta(stream_knn_drift_events_total[1h])) > 0
        labels: { severity: info }
        annotations:
          summary: The stream of {{ $labels.job }} has changed; its log names the features or the stage.

  - name: stream-knn-items
    rules:
      - alert: StreamKnnDisruption
        expr: max by (job) (stream_knn_disruptions) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Items of {{ $labels.job }} are held up; its log names the stage and the category.
      - alert: StreamKnnManyAtRisk
        expr: |
          sum by (job) (stream_knn_items_at_risk)
          / sum by (job) (stream_knn_join_waiting > 100) > 0.5
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Of the items of {{ $labels.job }} that are not yet overdue, {{ $value | humanizePercentage }} are at risk.
      - alert: StreamKnnTimersStopped
        # Timers run on the outcomes, so a stalled feed silences the item alerts too.
        expr: |
          sum by (job) (increase(stream_knn_timers_total[1d])) == 0
          and sum by (job) (increase(stream_knn_timers_total[1w])) > 0
          and max by (job) (stream_knn_join_waiting) > 100
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: For a day, no timer has fired for the open items of {{ $labels.job }}.
      - alert: StreamKnnUpdatesSkipped
        # With fields.key, each shard also skips the other shards' updates.
        expr: |
          (sum by (job) (delta(stream_knn_updates_skipped_total[6h])) > 100)
          > sum by (job) (delta(stream_knn_updates_total[6h]))
          unless max by (job) (stream_knn_keyed) == 1
        for: 1h
        labels: { severity: warning }
        annotations:
          summary: Most updates of {{ $labels.job }} find no open item.
