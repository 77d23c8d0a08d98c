{{ config(materialized='incremental', unique_key=['shop', 'day']) }}
SELECT shop, day, sum(cents) AS cents FROM {{ ref('paid') }}
{% if is_incremental() %} WHERE day >= (SELECT max(day) FROM {{ this }}) {% endif %}
GROUP BY shop, day
