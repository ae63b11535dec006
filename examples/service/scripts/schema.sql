CREATE TABLE products (
    id bigint PRIMARY KEY,
    name text NOT NULL CHECK (length(name) BETWEEN 1 AND 200)
);

CREATE TABLE reviews (
    product bigint NOT NULL,
    stars int NOT NULL
);

-- What the service caches: one row costs a pass over the product's reviews.
CREATE VIEW product_pages AS
SELECT id, name, count(stars) AS reviews, round(avg(stars), 2) AS rating
FROM products LEFT JOIN reviews ON product = id
GROUP BY id;

INSERT INTO products SELECT id, 'Product ' || id FROM generate_series(1, 100) AS id;

INSERT INTO reviews
SELECT id, 1 + (n * n + id) % 5 FROM products, generate_series(1, 2000) AS n ORDER BY id;

CREATE INDEX ON reviews (product);
VACUUM ANALYZE;

CREATE ROLE shop LOGIN;
GRANT SELECT ON product_pages TO shop;
GRANT SELECT, UPDATE ON products TO shop;
