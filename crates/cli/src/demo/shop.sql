CREATE TYPE order_status AS ENUM ('placed', 'paid', 'shipped');

CREATE TABLE customers (
    id    bigserial PRIMARY KEY,
    email text NOT NULL UNIQUE
);

CREATE TABLE products (
    sku   varchar(20) PRIMARY KEY,
    price numeric(10, 2) NOT NULL
);

CREATE TABLE orders (
    id        bigint PRIMARY KEY,
    customer  bigint NOT NULL,
    status    order_status NOT NULL DEFAULT 'placed',
    placed_at timestamptz NOT NULL DEFAULT now()
) PARTITION BY HASH (id) PARTITIONS 6;

CREATE INDEX ON orders (customer);

CREATE TABLE page_views (
    seen_at timestamptz TIME INDEX,
    shard   integer NOT NULL,
    path    text
) PARTITION ON COLUMNS (shard) (shard < 10, shard >= 10 AND shard < 20, shard >= 20);

ALTER TABLE orders ADD COLUMN note text;
