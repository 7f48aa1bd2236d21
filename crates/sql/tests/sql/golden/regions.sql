CREATE TABLE hashed (id bigint PRIMARY KEY) PARTITION BY HASH (id) PARTITIONS 8;
CREATE TABLE ranged (a int, b text) PARTITION ON COLUMNS (a) (a < 10, a >= 10 AND a < 20, a >= 20);
CREATE TABLE metrics (ts timestamp TIME INDEX, host text UNIQUE) WITH (skip_wal = true) PARTITION BY HASH (host) PARTITIONS 2;
CREATE TABLE events (time timestamptz, host text REFERENCES metrics (host), TIME INDEX (time)) WITH (skip_wal);
CREATE DATABASE IF NOT EXISTS other;
CREATE SCHEMA other.elsewhere;
CREATE TABLE other.elsewhere.unseen (a int);
