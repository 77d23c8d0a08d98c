{{ config(materialized='view') }}
SELECT * FROM public.sales WHERE cents > 0
