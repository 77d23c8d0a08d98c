shops:
  target: tried
  outputs:
    tried:
      type: postgres
      host: "{{ env_var('SHOPS_HOST') }}"
      port: "{{ env_var('SHOPS_PORT') | int }}"
      user: "{{ env_var('SHOPS_USER') }}"
      password: "{{ env_var('SHOPS_PASSWORD') }}"
      dbname: "{{ env_var('SHOPS_DATABASE') }}"
      schema: public
      threads: 2
