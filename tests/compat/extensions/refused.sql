INSERT INTO spatial_ref_sys (srid, proj4text) VALUES (990000, '+proj=longlat')
