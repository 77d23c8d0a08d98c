{{ config(materialized='materialized_view') }}
SELECT day, sum(cents) AS cents FROM {{ ref('paid') }} GROUP BY day
