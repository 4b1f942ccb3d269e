# Five simulated hospitals and a coordinator, on synthetic data. See docs/containers.md.
name: oncofed

x-confined: &confined
  user: ${ONCOFED_USER:-1000:1000}
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: [no-new-privileges]
  pull_policy: never
  stop_grace_period: 10s

x-build: &build
  context: .
  dockerfile: deploy/Dockerfile
  args: { TORCH: "${TORCH:-cpu}" }

x-study: &study
  SITES: site-1 site-2 site-3 site-4 site-5
  TASK: ${TASK:-lung-nodule}
  STUDY_OPTIONS: ${STUDY_OPTIONS:-}
  OWNER: ${ONCOFED_USER:-1000:1000}

x-site: &site
  <<: *confined
  image: oncofed-site
  entrypoint: [sh, /source/deploy/simulation/site.sh]
  networks: [hospitals]
  restart: on-failure:3
  depends_on:
    phantoms: { condition: service_completed_successfully }

networks:
  hospitals: { internal: true }
  outside: {} # for the server's pretrained weights, and the dashboard's port

services:
  folders:
    <<: *confined
    image: oncofed-server
    build: { <<: *build, target: server }
    user: "0:0"
    cap_add: [CHOWN, DAC_OVERRIDE]
    network_mode: none
    healthcheck: { disable: true }
    entrypoint: [sh, /source/deploy/simulation/folders.sh]
    environment: *study
    volumes: ["./certs:/certs", "./runs:/runs"]

  phantoms:
    <<: *confined
    image: oncofed-site
    build: { <<: *build, target: site }
    network_mode: none
    healthcheck: { disable: true }
    entrypoint: [sh, /source/deploy/simulation/phantoms.sh]
    environment: *study
    volumes: ["./runs/compose/data:/data"]
    depends_on:
      folders: { condition: service_completed_successfully }

  server:
    <<: *confined
    image: oncofed-server
    entrypoint: [sh, /source/deploy/simulation/server.sh]
    environment: *study
    networks: [hospitals, outside]
    ports: ["127.0.0.1:8080:8080"]
    volumes: ["./certs/server:/study", "./runs/compose/post:/post"]
    depends_on:
      folders: { condition: service_completed_successfully }

  site-1:
    <<: *site
    environment: { SITE_NAME: site-1, OMP_NUM_THREADS: 1 }
    volumes:
      - ./certs/site-1:/site
      - ./runs/compose/ledgers/site-1:/ledger
      - ./runs/compose/post/site-1:/post
      - ./runs/compose/data/site-1:/data:ro

  site-2:
    <<: *site
    environment: { SITE_NAME: site-2, OMP_NUM_THREADS: 1 }
    volumes:
      - ./certs/site-2:/site
      - ./runs/compose/ledgers/site-2:/ledger
      - ./runs/compose/post/site-2:/post
      - ./runs/compose/data/site-2:/data:ro

  site-3:
    <<: *site
    environment: { SITE_NAME: site-3, OMP_NUM_THREADS: 1 }
    volumes:
      - ./certs/site-3:/site
      - ./runs/compose/ledgers/site-3:/ledger
      - ./runs/compose/post/site-3:/post
      - ./runs/compose/data/site-3:/data:ro

  site-4:
    <<: *site
    environment: { SITE_NAME: site-4, OMP_NUM_THREADS: 1 }
    volumes:
      - ./certs/site-4:/site
      - ./runs/compose/ledgers/site-4:/ledger
      - ./runs/compose/post/site-4:/post
      - ./runs/compose/data/site-4:/data:ro

  site-5:
    <<: *site
    environment: { SITE_NAME: site-5, OMP_NUM_THREADS: 1 }
    volumes:
      - ./certs/site-5:/site
      - ./runs/compose/ledgers/site-5:/ledger
      - ./runs/compose/post/site-5:/post
      - ./runs/compose/data/site-5:/data:ro

  report:
    <<: *confined
    image: oncofed-server
    network_mode: none
    healthcheck: { disable: true }
    entrypoint: [sh, -c]
    command: ["cp -r /study/report.* /study/outcome.json /study/model /result && echo See runs/compose/result/report.html"]
    volumes: ["./certs/server:/study:ro", "./runs/compose/result:/result"]
    depends_on:
      server: { condition: service_completed_successfully }
