//! Hides passwords in text that may quote what the user typed.

pub(crate) const MASK: &str = "***";

/// Masks the password of every `scheme://user:password@host` and every `password=value`.
pub fn mask_passwords(text: &str) -> String {
    text.split_inclusive('\n').map(|line| mask_parameters(&mask_user_info(line))).collect()
}

fn mask_user_info(line: &str) -> String {
    let mut parts = line.split("://");
    let mut result = parts.next().unwrap_or_default().to_owned();
    for part in parts {
        result.push_str("://");
        // People leave `@`, `/` and spaces unescaped in passwords, so the mask runs to the last `@`.
        match (part.find(':'), part.rfind('@')) {
            (Some(colon), Some(at)) if colon < at => result.extend([&part[..=colon], MASK, &part[at..]]),
            _ => result.push_str(part),
        }
    }
    result
}

fn mask_parameters(line: &str) -> String {
    const KEY: &str = "password=";
    let lowercase = line.to_ascii_lowercase();
    let (mut result, mut rest) = (String::new(), line);
    while let Some(start) = lowercase[line.len() - rest.len()..].find(KEY) {
        let (before, value) = rest.split_at(start + KEY.len());
        let length = match value.strip_prefix('\'') {
            Some(quoted) => quoted.find('\'').map(|end| end + 2),
            None => value.find(|c: char| c == '&' || c.is_whitespace()),
        };
        result.extend([before, MASK]);
        rest = &value[length.unwrap_or(value.len())..];
    }
    result + rest
}

#[cfg(test)]
mod tests {
    use super::mask_passwords;

    #[test]
    fn passwords_are_masked_wherever_they_stand() {
        assert_eq!(mask_passwords("bad 'postgres://app:s3@c/r et@db:5432/x'"), "bad 'postgres://app:***@db:5432/x'");
        assert_eq!(mask_passwords("postgres://db/x?Password=abc&user=u"), "postgres://db/x?Password=***&user=u");
        assert_eq!(mask_passwords("host=db password='a b' user=u"), "host=db password=*** user=u");
    }

    #[test]
    fn text_without_a_password_is_kept() {
        for text in ["postgres://app@db:5432/x", "etcd://a:2379,b:2379/p\nask ann@example"] {
            assert_eq!(mask_passwords(text), text);
        }
    }
}
