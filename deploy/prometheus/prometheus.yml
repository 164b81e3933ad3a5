global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # Each replica counts only its own requests, so every address of the name is scraped.
  - job_name: warmroute
    authorization:
      credentials_file: viewer-key
    dns_sd_configs:
      - names: [router]
        type: A
        port: 8000
        refresh_interval: 5s
