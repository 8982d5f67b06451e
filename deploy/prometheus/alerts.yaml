groups:
  - name: systrace
    rules:
      # The daemon has already waited, so these two need not.
      - alert: TrainingHung
        expr: systrace_finding{cause="hang"} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.script }} is hung. Culprit: rank {{ or $labels.rank "not known" }}'
          description: Run `systrace report /var/lib/systrace --since 10m` on {{ $labels.instance }}.
      - alert: TrainingRankDied
        expr: systrace_finding{cause="rank_exit"} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.script }} has failed. First to die: rank {{ or $labels.rank "not known" }}'
          description: Run `systrace report /var/lib/systrace --since 10m` on {{ $labels.instance }}.
      - alert: TrainingNodeIsFaulty
        expr: systrace_machine_fault{action="drain_node"} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.instance }} should be drained: {{ $labels.fault }} in {{ $labels.part }}'
      - alert: TrainingSlow
        expr: systrace_finding{cause!~"hang|rank_exit|leak"} == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.script }} is slow: {{ $labels.cause }} on rank {{ or $labels.rank "not known" }}'
      - alert: TrainingWillRunOutOfMemory
        expr: systrace_leak_seconds_until_full < 12 * 3600
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.script }} leaks, and runs out of memory in {{ $value | humanizeDuration }}"
      # The rule above has the memory that leaks, and this one all else.
      - alert: TrainingWillRunOut
        expr: >-
          systrace_warning_seconds_left < 12 * 3600 unless
          (systrace_warning_seconds_left{resource="memory"} and ignoring (resource, rank) systrace_leak_seconds_until_full)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.script }} runs out of {{ $labels.resource }} in {{ $value | humanizeDuration }}. Used up by: rank {{ or $labels.rank "not known" }}'
      - alert: SystraceLosesEvents
        expr: rate(systrace_lost_events_total[5m]) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "systrace on {{ $labels.instance }} loses events. Check its disk, and ring-size"
      - alert: SystraceLeavesJobsUntraced
        expr: systrace_untraced_jobs > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has more jobs than max-jobs"
  # These are for `systrace watch`, which sees all nodes of a job. With it, the first four above can go.
  - name: systrace-watch
    rules:
      - alert: ClusterJobHung
        expr: systrace_watch_finding{cause="hang"} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.run }} is hung. Culprit: rank {{ or $labels.rank "not known" }} {{ $labels.node }}'
      - alert: ClusterJobFailed
        expr: systrace_watch_finding{cause="rank_exit"} == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.run }} has failed. First to die: rank {{ or $labels.rank "not known" }} {{ $labels.node }}'
      - alert: ClusterNodeIsFaulty
        expr: max by (node, cause, kind) (systrace_watch_finding{action="drain_node", node!=""}) == 1
        labels:
          severity: critical
        annotations:
          summary: '{{ $labels.node }} should be drained: {{ or $labels.kind $labels.cause }}'
      - alert: ClusterJobSlow
        expr: systrace_watch_finding{cause!~"hang|rank_exit|leak"} == 1 and on (run, cause) systrace_watch_finding_lost_seconds
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: '{{ $labels.run }} is slow: {{ $labels.cause }} on rank {{ or $labels.rank "not known" }} {{ $labels.node }}'
      - alert: SystraceNodeIsSilent
        expr: systrace_watch_node_silent == 1
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "Nothing comes from {{ $labels.node }}. Check the node, its daemon and its shipper"
      - alert: SystraceWatchIsBlind
        expr: systrace_watch_source_up == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "systrace watch cannot read {{ $labels.source }}, so it judges no job there"
