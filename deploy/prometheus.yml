global:
  scrape_interval: 5s  # Agents report their load this often.

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: offerd
    scheme: https
    tls_config:
      ca_file: /var/lib/offerd/join/ca.pem  # A copy of tls/ca.pem in the master's data directory.
    static_configs:
      - targets: ["master:7080"]  # With several masters, list them all.
