{{ config(materialized='table') }}
SELECT shop, sum(cents) AS cents, rank() OVER (ORDER BY sum(cents) DESC) AS place FROM {{ ref('paid') }} GROUP BY shop
