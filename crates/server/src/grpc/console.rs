//! ConsoleService.

use async_trait::async_trait;
use metasrv_proto::v1;
use metasrv_proto::v1::console_service_server::ConsoleService;
use tonic::Request;

use super::api::{Api, Reply};

#[async_trait]
impl ConsoleService for Api {
    async fn get_page(&self, request: Request<v1::GetPageRequest>) -> Reply<v1::GetPageResponse> {
        self.call(|services| async move {
            let json = crate::console::page(services, self.leadership.address(), request.into_inner()).await?;
            Ok(v1::GetPageResponse { json })
        })
        .await
    }
}
