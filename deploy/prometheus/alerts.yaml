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
