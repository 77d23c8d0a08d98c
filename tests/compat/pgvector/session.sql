-- pgvector adds its own sum and avg, operators to order by, and settings.
CREATE EXTENSION vector;
CREATE TABLE passages (tenant bigint, id int, words int, embedding vector(3), PRIMARY KEY (tenant, id));
INSERT INTO passages SELECT g % 20, g, g * 7 % 50, ARRAY[g, g % 7, g % 11] FROM generate_series(1, 200) g;
CREATE INDEX ON passages USING hnsw (embedding vector_l2_ops);
SET hnsw.ef_search = 200;

SELECT id, embedding FROM passages WHERE tenant = 3 ORDER BY embedding <-> '[60.2, 3, 5]' LIMIT 3;
SELECT id, round((embedding <-> '[60.2, 3, 5]')::numeric, 3) FROM passages ORDER BY embedding <-> '[60.2, 3, 5]' LIMIT 5;
SELECT sum(embedding), avg(embedding), sum(words), round(avg(words), 2) FROM passages;
SELECT tenant % 3, sum(embedding), sum(words) FROM passages GROUP BY 1 ORDER BY 1;
UPDATE passages SET embedding = embedding + '[1, 1, 1]' WHERE words < 10;
SELECT count(DISTINCT embedding), max(vector_norm(embedding)) FROM passages;
SHOW hnsw.ef_search;
