//! Values, expressions, rows and partition rules, by themselves and against PostgreSQL.

mod damaged;
mod expressions;
mod generate;
mod partitions;
mod rows;
mod values;
mod values_postgres;
