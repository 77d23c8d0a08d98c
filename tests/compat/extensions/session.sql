-- pg_partman and PostGIS change the schema from inside their functions.
SET client_min_messages = warning;
CREATE EXTENSION pg_partman;
CREATE EXTENSION postgis;

CREATE TABLE readings (meter bigint, week int NOT NULL) PARTITION BY RANGE (week);
SELECT create_parent('public.readings', 'week', 'native', '10');
SELECT create_partition_id('public.readings', '{100}');
INSERT INTO readings SELECT g, week FROM generate_series(1, 20) g, unnest('{0, 10, 20, 30, 40, 105, 999}'::int[]) week;
SELECT partition_tablename FROM show_partitions('public.readings');
SELECT count(*) FROM readings_p100;

CREATE TABLE places (region bigint);
INSERT INTO places SELECT generate_series(1, 40);
SELECT AddGeometryColumn('places', 'spot', 4326, 'POINT', 2);
CREATE INDEX ON places USING gist (spot);
UPDATE places SET spot = ST_SetSRID(ST_MakePoint(region, region / 2), 4326);
SELECT ST_Extent(spot), round(max(ST_X(ST_Transform(spot, 3857)))) FROM places;
SELECT ST_AsGeoJSON(p.*) FROM places p ORDER BY spot <-> 'SRID=4326;POINT(7.2 3)' LIMIT 2;
SELECT f_table_name, srid, type FROM geometry_columns;
