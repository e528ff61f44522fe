global:
  scrape_interval: 5s  # Agents report their load this often.

scrape_configs:
  - job_name: offerd
    static_configs:
      - targets: ["master:7080"]
