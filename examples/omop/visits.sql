-- One row for each emergency or inpatient visit in OMOP CDM 5.3 or 5.4, as known 30 minutes after arrival.
-- It is written for PostgreSQL 12 or later. Five lines end in what SQLite needs in their place.
WITH acute (concept) AS (
    VALUES (9203), (9201), (262), (8870)  -- emergency, inpatient, both; MIMIC's emergency admissions
),
signs (name, concept, unit, zero, step) AS (  -- A value in any other unit is missing.
    VALUES
        ('pulse', 3027018, 8541, 0, 1.0),
        ('resp_rate', 3024171, 8541, 0, 1.0),
        ('temp_c', 3020891, 586323, 0, 1.0),
        ('temp_c', 3020891, 9289, 32, 1.8),  -- Fahrenheit
        ('spo2', 40762499, 8554, 0, 1.0),
        ('spo2', 3016502, 8554, 0, 1.0),
        ('sbp', 3004249, 8876, 0, 1.0),
        ('dbp', 3012888, 8876, 0, 1.0)
),
visits AS NOT MATERIALIZED (
    SELECT
        visit_occurrence_id AS id,
        person_id,
        visit_start_date AS day,
        COALESCE(visit_start_datetime, visit_start_date) AS arrived,
        COALESCE(visit_start_datetime, visit_start_date) + INTERVAL '30 minutes' AS predicted,  -- SQLite: datetime(COALESCE(visit_start_datetime, visit_start_date), '+30 minutes') AS predicted,
        visit_start_date - INTERVAL '365 days' AS year_before,  -- SQLite: date(visit_start_date, '-365 days') AS year_before,
        visit_start_date + INTERVAL '31 days' AS survived,  -- SQLite: date(visit_start_date, '+31 days') AS survived,
        visit_start_date + INTERVAL '37 days' AS settled,  -- SQLite: date(visit_start_date, '+37 days') AS settled,
        EXTRACT(YEAR FROM visit_start_date) AS year  -- SQLite: strftime('%Y', visit_start_date) AS year
    FROM visit_occurrence
    WHERE visit_concept_id IN (SELECT concept FROM acute)
),
-- How far the database has been loaded. A visit in the future does not count, unless all dates are shifted.
loaded (day) AS (
    SELECT COALESCE(MAX(CASE WHEN visit_start_date <= CURRENT_DATE THEN visit_start_date END), MAX(visit_start_date))
    FROM visit_occurrence
),
-- A time of midnight stands for a date alone, so such a value counts only from the next day.
measured AS NOT MATERIALIZED (
    SELECT
        v.id AS visit,
        s.name,
        (m.value_as_number - s.zero) / s.step AS value,
        COALESCE(m.measurement_datetime, m.measurement_date) AS taken,
        m.measurement_id AS id
    FROM visits v
    JOIN measurement m ON m.person_id = v.person_id
    JOIN signs s ON s.concept = m.measurement_concept_id AND s.unit = m.unit_concept_id
    WHERE m.value_as_number IS NOT NULL
        AND m.measurement_date >= v.year_before
        AND COALESCE(m.measurement_datetime, m.measurement_date) <= v.predicted
        AND (m.measurement_date < v.day OR SUBSTR(CAST(m.measurement_datetime AS TEXT), 12, 8) > '00:00:00')
),
-- A diagnosis made at discharge often bears the time of admission, so only visits that had ended count.
earlier AS NOT MATERIALIZED (
    SELECT v.id AS visit, v.day, e.visit_occurrence_id, e.visit_concept_id
    FROM visits v
    JOIN visit_occurrence e ON e.person_id = v.person_id
    WHERE e.visit_start_date < v.day AND e.visit_end_date < v.day AND e.visit_end_date >= v.year_before
)
SELECT
    v.id AS visit_id,
    v.person_id,
    v.arrived,
    v.year - p.year_of_birth AS age,
    CASE p.gender_concept_id WHEN 8532 THEN 'F' WHEN 8507 THEN 'M' END AS sex,
    (SELECT value FROM measured WHERE visit = v.id AND name = 'pulse' ORDER BY taken DESC, id DESC LIMIT 1) AS pulse,
    (SELECT value FROM measured WHERE visit = v.id AND name = 'resp_rate' ORDER BY taken DESC, id DESC LIMIT 1) AS resp_rate,
    (SELECT value FROM measured WHERE visit = v.id AND name = 'temp_c' ORDER BY taken DESC, id DESC LIMIT 1) AS temp_c,
    (SELECT value FROM measured WHERE visit = v.id AND name = 'spo2' ORDER BY taken DESC, id DESC LIMIT 1) AS spo2,
    (SELECT value FROM measured WHERE visit = v.id AND name = 'sbp' ORDER BY taken DESC, id DESC LIMIT 1) AS sbp,
    (SELECT value FROM measured WHERE visit = v.id AND name = 'dbp' ORDER BY taken DESC, id DESC LIMIT 1) AS dbp,
    (
        SELECT COUNT(*) FROM earlier WHERE visit = v.id AND visit_concept_id IN (SELECT concept FROM acute)
    ) AS prior_visits,
    (
        SELECT COUNT(DISTINCT c.condition_concept_id)
        FROM earlier e
        JOIN condition_occurrence c ON c.visit_occurrence_id = e.visit_occurrence_id
        WHERE e.visit = v.id AND c.condition_start_date < e.day AND c.condition_concept_id <> 0
    ) AS prior_conditions,
    -- Deaths wait for a week like survivals, so that recent labels do not lean towards either.
    CASE
        WHEN v.settled > (SELECT day FROM loaded) THEN NULL
        WHEN EXISTS (SELECT 1 FROM death WHERE person_id = v.person_id AND death_date < v.survived) THEN 1
        ELSE 0
    END AS died_30d
FROM visits v
JOIN person p ON p.person_id = v.person_id
WHERE NOT EXISTS (SELECT 1 FROM death WHERE person_id = v.person_id AND death_date < v.day)
