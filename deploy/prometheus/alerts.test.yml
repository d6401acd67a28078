# promtool test rules alerts.test.yml
# Each case has one time at which its alert is silent, and one at which only the faulty jobs fire.
rule_files: [alerts.yml]
evaluation_interval: 1m
tests:
  - name: StreamKnnNoReadyWorker - no worker is ready or all have vanished, not while one is left
    interval: 1m
    input_series:
      - { series: 'up{job="stream-knn-unready"}', values: 1x20 }
      - { series: 'stream_knn_ready{job="stream-knn-unready"}', values: 1 1 0x18 }
      - { series: 'up{job="stream-knn-vanished"}', values: 1 1 stale }
      - { series: 'stream_knn_ready{job="stream-knn-vanished"}', values: 1 1 stale }
      - { series: 'up{job="stream-knn-fine"}', values: 1x20 }
      - { series: 'stream_knn_ready{job="stream-knn-fine", instance="a"}', values: 1x20 }
      - { series: 'stream_knn_ready{job="stream-knn-fine", instance="b"}', values: 0x20 }
      - { series: 'up{job="other"}', values: 1x20 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnNoReadyWorker", alertstate="firing"})
        eval_time: 6m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnNoReadyWorker", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{job="stream-knn-unready"}', value: 1 }
          - { labels: '{job="stream-knn-vanished"}', value: 1 }

  - name: StreamKnnWorkerDown - a worker stays down, not for a restart or another service
    interval: 1m
    input_series:
      - { series: 'up{job="stream-knn-bad"}', values: 0x10 }
      - { series: 'up{job="stream-knn-fine"}', values: 0 0 0 1x7 }
      - { series: 'up{job="other"}', values: 0x10 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnWorkerDown", alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnWorkerDown", alertstate="firing"})
        eval_time: 6m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnWorkerNotReady - a worker stays unready, not while it catches up
    interval: 1m
    input_series:
      - { series: 'stream_knn_ready{job="stream-knn-bad"}', values: 0x40 }
      - { series: 'stream_knn_ready{job="stream-knn-fine"}', values: 0x20 1x19 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnWorkerNotReady", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnWorkerNotReady", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnRestarting - three restarts, not one
    interval: 5m
    input_series:
      - { series: 'process_start_time_seconds{job="stream-knn-bad"}', values: 1 2 3 4 4 }
      - { series: 'process_start_time_seconds{job="stream-knn-fine"}', values: 1 1 2 2 2 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnRestarting", alertstate="firing"})
        eval_time: 10m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnRestarting", alertstate="firing"})
        eval_time: 16m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnDisconnected - an outage, not a blip
    interval: 1m
    input_series:
      - { series: 'stream_knn_connected{job="stream-knn-bad"}', values: 0x5 }
      - { series: 'stream_knn_connected{job="stream-knn-fine"}', values: 0 1x4 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnDisconnected", alertstate="firing"})
        eval_time: 1m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnDisconnected", alertstate="firing"})
        eval_time: 3m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnFallingBehind - a lag that grows or is stuck, not one that is small or shrinks
    interval: 1m
    input_series:
      - { series: 'stream_knn_lag{job="stream-knn-growing"}', values: 2000+500x30 }
      - { series: 'stream_knn_lag{job="stream-knn-stuck"}', values: 5000x30 }
      - { series: 'stream_knn_lag{job="stream-knn-shrinking"}', values: 90000-1000x30 }
      - { series: 'stream_knn_lag{job="stream-knn-small"}', values: 10+1x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnFallingBehind", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnFallingBehind", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{job="stream-knn-growing"}', value: 1 }
          - { labels: '{job="stream-knn-stuck"}', value: 1 }

  - name: StreamKnnSlow - one in twenty is slow, not one in a thousand
    interval: 1m
    input_series:
      - { series: 'stream_knn_latency_seconds_bucket{job="stream-knn-bad", le="1.0"}', values: 0+950x30 }
      - { series: 'stream_knn_latency_seconds_bucket{job="stream-knn-bad", le="2.5"}', values: 0+1000x30 }
      - { series: 'stream_knn_latency_seconds_bucket{job="stream-knn-bad", le="+Inf"}', values: 0+1000x30 }
      - { series: 'stream_knn_latency_seconds_bucket{job="stream-knn-fine", le="1.0"}', values: 0+999x30 }
      - { series: 'stream_knn_latency_seconds_bucket{job="stream-knn-fine", le="2.5"}', values: 0+1000x30 }
      - { series: 'stream_knn_latency_seconds_bucket{job="stream-knn-fine", le="+Inf"}', values: 0+1000x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnSlow", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnSlow", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnDeadLetters - a share of the topic, not a few or an idle topic
    interval: 1m
    input_series:
      - { series: 'stream_knn_messages_total{job="stream-knn-bad"}', values: 0+1000x30 }
      - { series: 'stream_knn_dead_letters_total{job="stream-knn-bad"}', values: 0+50x30 }
      - { series: 'stream_knn_messages_total{job="stream-knn-fine"}', values: 0+1000x30 }
      - { series: 'stream_knn_dead_letters_total{job="stream-knn-fine"}', values: 0+1x30 }
      - { series: 'stream_knn_messages_total{job="stream-knn-idle"}', values: 9x30 }
      - { series: 'stream_knn_dead_letters_total{job="stream-knn-idle"}', values: 9x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnDeadLetters", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnDeadLetters", alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnOffsetsLost - for an hour, even if the loss came before the first scrape
    interval: 1m
    input_series:
      - { series: 'stream_knn_lost_offsets_total{job="stream-knn-at-start"}', values: 40x90 }
      - { series: 'stream_knn_lost_offsets_total{job="stream-knn-later"}', values: 0 0 7x88 }
      - { series: 'stream_knn_lost_offsets_total{job="stream-knn-fine"}', values: 0x90 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnOffsetsLost", alertstate="firing"})
        eval_time: 80m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnOffsetsLost", alertstate="firing"})
        eval_time: 5m
        exp_samples:
          - { labels: '{job="stream-knn-at-start"}', value: 1 }
          - { labels: '{job="stream-knn-later"}', value: 1 }

  - name: StreamKnnSnapshotsFailing - failures that go on, not one
    interval: 1m
    input_series:
      - { series: 'stream_knn_snapshot_failures_total{job="stream-knn-bad"}', values: 0+1x20 }
      - { series: 'stream_knn_snapshot_failures_total{job="stream-knn-fine"}', values: 0 1x19 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnSnapshotsFailing", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnSnapshotsFailing", alertstate="firing"})
        eval_time: 7m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnSnapshotStale - changes stay unsaved
    interval: 1m
    input_series:
      - { series: 'stream_knn_snapshot_age_seconds{job="stream-knn-bad"}', values: 0+60x40 }
      - { series: 'stream_knn_snapshot_age_seconds{job="stream-knn-fine"}', values: 55x40 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnSnapshotStale", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnSnapshotStale", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnWorseThanBaseline - clearly worse, not level or with no error at all
    interval: 5m
    input_series:
      - { series: 'stream_knn_loss{job="stream-knn-bad"}', values: 0.3x20 }
      - { series: 'stream_knn_baseline_loss{job="stream-knn-bad"}', values: 0.2x20 }
      - { series: 'stream_knn_loss{job="stream-knn-level"}', values: 0.201x20 }
      - { series: 'stream_knn_baseline_loss{job="stream-knn-level"}', values: 0.2x20 }
      - { series: 'stream_knn_loss{job="stream-knn-constant"}', values: 0x20 }
      - { series: 'stream_knn_baseline_loss{job="stream-knn-constant"}', values: 0x20 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnWorseThanBaseline", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnWorseThanBaseline", alertstate="firing"})
        eval_time: 70m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnLowSupport - a third of predictions, not one in fifty
    interval: 1m
    input_series:
      - { series: 'stream_knn_predictions_total{job="stream-knn-bad"}', values: 0+300x40 }
      - { series: 'stream_knn_flagged_total{job="stream-knn-bad"}', values: 0+100x40 }
      - { series: 'stream_knn_predictions_total{job="stream-knn-fine"}', values: 0+300x40 }
      - { series: 'stream_knn_flagged_total{job="stream-knn-fine"}', values: 0+6x40 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnLowSupport", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnLowSupport", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnLowRecall - recall stays low
    interval: 1m
    input_series:
      - { series: 'stream_knn_recall{job="stream-knn-bad"}', values: 0.8x40 }
      - { series: 'stream_knn_recall{job="stream-knn-fine"}', values: 0.99x40 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnLowRecall", alertstate="firing"})
        eval_time: 20m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnLowRecall", alertstate="firing"})
        eval_time: 35m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnNotLearning - queries without labels, not an idle stream
    interval: 5m
    input_series:
      - { series: 'stream_knn_predictions_total{job="stream-knn-bad"}', values: 0+10x300 }
      - { series: 'stream_knn_learned_total{job="stream-knn-bad"}', values: 500x300 }
      - { series: 'stream_knn_predictions_total{job="stream-knn-fine"}', values: 0+10x300 }
      - { series: 'stream_knn_learned_total{job="stream-knn-fine"}', values: 500+1x300 }
      - { series: 'stream_knn_predictions_total{job="stream-knn-idle"}', values: 9x300 }
      - { series: 'stream_knn_learned_total{job="stream-knn-idle"}', values: 500x300 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnNotLearning", alertstate="firing"})
        eval_time: 12h
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnNotLearning", alertstate="firing"})
        eval_time: 1450m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnMostlyOverdue - most outcomes stop, not for ordinary lateness or a handful
    interval: 5m
    input_series:
      - { series: 'stream_knn_learned_total{job="stream-knn-bad"}', values: 0+100x30 }
      - { series: 'stream_knn_join_overdue_total{job="stream-knn-bad"}', values: 0+100x30 }
      - { series: 'stream_knn_learned_total{job="stream-knn-fine"}', values: 0+100x30 }
      - { series: 'stream_knn_join_overdue_total{job="stream-knn-fine"}', values: 0+15x30 }
      - { series: 'stream_knn_learned_total{job="stream-knn-few"}', values: 0+1x30 }
      - { series: 'stream_knn_join_overdue_total{job="stream-knn-few"}', values: 0+1x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnMostlyOverdue", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnMostlyOverdue", alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnQueriesExpiring - many expire, even if nothing is learned
    interval: 5m
    input_series:
      - { series: 'stream_knn_learned_total{job="stream-knn-bad"}', values: 500x30 }
      - { series: 'stream_knn_join_expired_total{job="stream-knn-bad"}', values: 0+100x30 }
      - { series: 'stream_knn_learned_total{job="stream-knn-fine"}', values: 0+1000x30 }
      - { series: 'stream_knn_join_expired_total{job="stream-knn-fine"}', values: 0+50x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnQueriesExpiring", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnQueriesExpiring", alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnDrift - a new event, not a count that a crash set back
    interval: 1m
    input_series:
      - { series: 'stream_knn_drift_events_total{job="stream-knn-bad"}', values: 3x10 4x10 }
      - { series: 'stream_knn_drift_events_total{job="stream-knn-restored"}', values: 4x10 3x10 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnDrift", alertstate="firing"})
        eval_time: 5m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnDrift", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnDisruption - one goes on, not one that was soon over
    interval: 1m
    input_series:
      - { series: 'stream_knn_disruptions{job="stream-knn-bad"}', values: 1x20 }
      - { series: 'stream_knn_disruptions{job="stream-knn-brief"}', values: 1 1 0x18 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnDisruption", alertstate="firing"})
        eval_time: 3m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnDisruption", alertstate="firing"})
        eval_time: 15m
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnManyAtRisk - most items are at risk, not a usual share or most of a handful
    interval: 5m
    input_series:
      - { series: 'stream_knn_items_at_risk{job="stream-knn-bad"}', values: 700x30 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-bad"}', values: 1000x30 }
      - { series: 'stream_knn_items_at_risk{job="stream-knn-fine"}', values: 150x30 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-fine"}', values: 1000x30 }
      - { series: 'stream_knn_items_at_risk{job="stream-knn-few"}', values: 9x30 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-few"}', values: 10x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnManyAtRisk", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnManyAtRisk", alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnTimersStopped - timers cease, not a model that has none or no open items
    interval: 5m
    input_series:
      - { series: 'stream_knn_timers_total{job="stream-knn-bad"}', values: 0+10x12 120x320 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-bad"}', values: 500x333 }
      - { series: 'stream_knn_timers_total{job="stream-knn-fine"}', values: 0+10x333 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-fine"}', values: 500x333 }
      - { series: 'stream_knn_timers_total{job="stream-knn-unwatched"}', values: 0x333 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-unwatched"}', values: 500x333 }
      - { series: 'stream_knn_timers_total{job="stream-knn-empty"}', values: 0+10x12 120x320 }
      - { series: 'stream_knn_join_waiting{job="stream-knn-empty"}', values: 0x333 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnTimersStopped", alertstate="firing"})
        eval_time: 12h
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnTimersStopped", alertstate="firing"})
        eval_time: 27h
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }

  - name: StreamKnnUpdatesSkipped - most find no item, not a few or other shards' updates
    interval: 5m
    input_series:
      - { series: 'stream_knn_updates_skipped_total{job="stream-knn-bad"}', values: 0+100x30 }
      - { series: 'stream_knn_updates_total{job="stream-knn-bad"}', values: 0+10x30 }
      - { series: 'stream_knn_updates_skipped_total{job="stream-knn-fine"}', values: 0+20x30 }
      - { series: 'stream_knn_updates_total{job="stream-knn-fine"}', values: 0+1000x30 }
      - { series: 'stream_knn_updates_skipped_total{job="stream-knn-sharded"}', values: 0+100x30 }
      - { series: 'stream_knn_updates_total{job="stream-knn-sharded"}', values: 0+20x30 }
      - { series: 'stream_knn_keyed{job="stream-knn-sharded"}', values: 1x30 }
    promql_expr_test:
      - expr: group by (job) (ALERTS{alertname="StreamKnnUpdatesSkipped", alertstate="firing"})
        eval_time: 30m
        exp_samples: []
      - expr: group by (job) (ALERTS{alertname="StreamKnnUpdatesSkipped", alertstate="firing"})
        eval_time: 2h
        exp_samples:
          - { labels: '{job="stream-knn-bad"}', value: 1 }
