//! Servers and real datanodes in one process, driven through the generated gRPC clients alone.

mod catalog;
mod cluster;
mod ddl;
mod failover;
mod limits;
mod procedures;
mod standard;
mod typed;
