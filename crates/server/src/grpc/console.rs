//! ConsoleService.

use async_trait::async_trait;
use metasrv_proto::v1;
use metasrv_proto::v1::console_service_server::ConsoleService;
use tonic::Request;

use super::gate::{Gate, Reply};

#[async_trait]
impl ConsoleService for Gate {
    async fn get_page(&self, request: Request<v1::GetPageRequest>) -> Reply<v1::GetPageResponse> {
        self.call(|office| async move {
            let json = crate::console::page(office, self.seat.address(), request.into_inner()).await?;
            Ok(v1::GetPageResponse { json })
        })
        .await
    }
}
